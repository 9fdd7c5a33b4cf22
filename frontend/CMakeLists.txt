add_subdirectory(ops)
add_subdirectory(json)
add_subdirectory(aten)
