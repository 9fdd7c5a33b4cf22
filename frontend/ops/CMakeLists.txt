gradplan_library(gp_ops
  activations.cpp
  arguments.cpp
  autograd.cpp
  convolution.cpp
  elementwise.cpp
  linear.cpp
  losses.cpp
  normalization.cpp
  optimizers.cpp
  pooling.cpp
  random.cpp
  reductions.cpp
  resampling.cpp
  shapes.cpp
  step_state.cpp)
target_link_libraries(gp_ops PUBLIC gp_ir)
