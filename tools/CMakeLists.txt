add_subdirectory(gradplan)
add_subdirectory(opt)
add_subdirectory(run)
