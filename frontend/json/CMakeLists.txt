gradplan_library(gp_json_frontend
  blocks.cpp
  call.cpp
  description.cpp
  entries.cpp
  evaluation.cpp
  field.cpp
  functions.cpp
  graph.cpp
  json_tree.cpp
  layers.cpp
  schedules.cpp
  sizes.cpp)
target_link_libraries(gp_json_frontend PUBLIC gp_ir PRIVATE gp_ops nlohmann_json::nlohmann_json)
