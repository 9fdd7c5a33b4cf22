# Build it against an installation: cmake -S examples/c -B /tmp/train -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(train C)

find_package(gradplan REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE gradplan::runtime)
