# What a wheel holds besides the Python package. scikit-build-core installs it.

option(GRADPLAN_WHEEL_HAS_COMPILER_PROGRAM "Put `gradplan` in the wheel, with a second copy of LLVM" ON)

# A manylinux wheel may count on glibc, libgcc and zlib, but only on an old libstdc++. The rest is linked in.
add_library(gp_fmt OBJECT runtime/c/fmt.cpp)
target_link_libraries(gp_fmt PRIVATE fmt::fmt)
set_target_properties(zstd::libzstd_shared PROPERTIES IMPORTED_LOCATION ${zstd_STATIC_LIBRARY})

# put_in_wheel(TARGET FOLDER...)
function(put_in_wheel target)
  target_link_libraries(${target} PRIVATE gp_fmt)
  target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--gc-sections,--as-needed)
  # conda's compiler makes all that it links search the builder's environment.
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON)
  install(CODE "file(RPATH_REMOVE FILE \"$<TARGET_FILE:${target}>\")")
  foreach(folder ${ARGN})
    install(TARGETS ${target} DESTINATION ${folder})
  endforeach()
endfunction()

put_in_wheel(gradplan_python gradplan)
put_in_wheel(gradplan_matching gradplan)
put_in_wheel(gradplan-run ${SKBUILD_SCRIPTS_DIR})
if(GRADPLAN_WHEEL_HAS_COMPILER_PROGRAM)
  put_in_wheel(gradplan ${SKBUILD_SCRIPTS_DIR})
endif()
if(GRADPLAN_HAS_CUDNN)
  add_dependencies(gradplan_python gradplan_cudnn)
  # The programs cannot know the way from bin/ to site-packages/, so they get a copy of their own.
  put_in_wheel(gradplan_cudnn gradplan/lib ${SKBUILD_DATA_DIR}/lib/gradplan)
endif()
