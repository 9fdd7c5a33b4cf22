# What a wheel holds besides the Python package. scikit-build-core installs it.

# A manylinux wheel may count on these. Any other library that we link travels with us.
set(system_libraries "^ld-linux" "^lib(c|m|dl|rt|pthread|z|gcc_s|stdc\\+\\+)\\.so")

option(GRADPLAN_WHEEL_HAS_COMPILER_PROGRAM "Put `gradplan` in the wheel, with a second copy of LLVM" ON)
set(programs gradplan-run)
if(GRADPLAN_WHEEL_HAS_COMPILER_PROGRAM)
  list(APPEND programs gradplan)
endif()

foreach(target ${programs} gradplan_python)
  target_link_options(${target} PRIVATE LINKER:--gc-sections,--as-needed)
endforeach()

set_target_properties(gradplan_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
install(TARGETS gradplan_python RUNTIME_DEPENDENCY_SET for_package DESTINATION gradplan)
install(RUNTIME_DEPENDENCY_SET for_package PRE_EXCLUDE_REGEXES ${system_libraries} DESTINATION gradplan/lib)

if(GRADPLAN_HAS_CUDNN)
  add_dependencies(gradplan_python gradplan_cudnn)
  install(TARGETS gradplan_cudnn DESTINATION gradplan/lib)
  install(TARGETS gradplan_cudnn DESTINATION ${SKBUILD_DATA_DIR}/lib/gradplan)
endif()

# The programs cannot know the way from bin/ to site-packages/, so they get libraries of their own.
set_target_properties(${programs} PROPERTIES INSTALL_RPATH $ORIGIN/../lib/gradplan)
install(TARGETS ${programs} RUNTIME_DEPENDENCY_SET for_programs DESTINATION ${SKBUILD_SCRIPTS_DIR})
install(RUNTIME_DEPENDENCY_SET for_programs PRE_EXCLUDE_REGEXES ${system_libraries}
        DESTINATION ${SKBUILD_DATA_DIR}/lib/gradplan)
