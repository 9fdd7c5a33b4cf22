gradplan_library(gp_io checkpoint.cpp encoding.cpp gzip.cpp host_tensor.cpp idx.cpp npy.cpp npz.cpp safetensors.cpp
                       tensor_file.cpp zip.cpp)
target_link_libraries(gp_io PUBLIC gp_support PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
