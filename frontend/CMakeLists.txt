add_subdirectory(ops)
add_subdirectory(json)
add_subdirectory(aten)
add_subdirectory(python/native)
