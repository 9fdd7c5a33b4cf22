gradplan_library(gp_base file.cpp hash.cpp pages.cpp shared_bytes.cpp strides.cpp units.cpp)
target_include_directories(gp_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(gp_base PUBLIC gp_support)
