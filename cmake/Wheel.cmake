# What a wheel holds besides the Python package. scikit-build-core installs it.

option(GRADPLAN_WHEEL_HAS_COMPILER_PROGRAM "Put `gradplan` in the wheel, with a second copy of LLVM" ON)
set(programs gradplan-run)
if(GRADPLAN_WHEEL_HAS_COMPILER_PROGRAM)
  list(APPEND programs gradplan)
endif()
install(TARGETS ${programs} DESTINATION ${SKBUILD_SCRIPTS_DIR})
install(TARGETS gradplan_python DESTINATION gradplan)
set(binaries ${programs} gradplan_python)

# A manylinux wheel may count on glibc, libgcc and zlib, and only on an old libstdc++. The rest is linked in.
add_library(gp_fmt OBJECT runtime/c/fmt.cpp)
target_link_libraries(gp_fmt PRIVATE fmt::fmt)
foreach(target ${binaries})
  target_link_libraries(${target} PRIVATE gp_fmt)
endforeach()
set_target_properties(zstd::libzstd_shared PROPERTIES IMPORTED_LOCATION ${zstd_STATIC_LIBRARY})

if(GRADPLAN_HAS_CUDNN)
  list(APPEND binaries gradplan_cudnn)
  add_dependencies(gradplan_python gradplan_cudnn)
  # The programs cannot know the way from bin/ to site-packages/, so they get a copy of their own.
  install(TARGETS gradplan_cudnn DESTINATION gradplan/lib)
  install(TARGETS gradplan_cudnn DESTINATION ${SKBUILD_DATA_DIR}/lib/gradplan)
endif()

foreach(target ${binaries})
  target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--gc-sections,--as-needed)
endforeach()
# conda's compiler adds its own folder to every search path.
set_target_properties(${binaries} PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_REMOVE_ENVIRONMENT_RPATH ON)
