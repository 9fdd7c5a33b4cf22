gradplan_unit_test(ir_test
  SOURCES derivatives_test.cpp interpreter_test.cpp random_test.cpp round_trip_test.cpp
  LIBRARIES gp_passes gp_json_frontend gp_support)
target_compile_definitions(ir_test PRIVATE GRADPLAN_ROOT="${PROJECT_SOURCE_DIR}")
gradplan_unit_test(op_def_test SOURCES op_def_test.cpp LIBRARIES gp_ir)
