gradplan_library(gp_aten
  call.cpp
  creation.cpp
  elementwise.cpp
  indexing.cpp
  layers.cpp
  operators.cpp
  reductions.cpp
  scope.cpp
  shapes.cpp
  trace.cpp)
target_link_libraries(gp_aten PUBLIC gp_ir PRIVATE gp_ops nlohmann_json::nlohmann_json)
