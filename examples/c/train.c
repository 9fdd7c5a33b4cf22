/* Fits y = 3x - 1 with a saved plan:
 *
 *     gradplan compile line.json -o line.gplan && ./train line.gplan
 */

#include <gradplan.h>
#include <stdio.h>
#include <stdlib.h>

#define BATCH 32
#define STEPS 500

static void check(gp_status status) {
  if (status == GP_OK) return;
  fprintf(stderr, "train: %s\n", gp_last_error());
  exit(EXIT_FAILURE);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: train PLAN\n");
    return EXIT_FAILURE;
  }
  gp_plan* plan = NULL;
  gp_instance* instance = NULL;
  size_t train = 0;
  check(gp_plan_load(argv[1], &plan));
  check(gp_plan_find_entry(plan, "train", &train));
  check(gp_instance_create(plan, NULL, &instance));
  check(gp_instance_set(instance, "lr", 0.25));

  float x[BATCH];
  float y[BATCH];
  float loss = 0;
  const void* inputs[] = {x, y};
  void* outputs[] = {&loss};
  for (size_t i = 0; i < 2; ++i) {
    const gp_tensor_info* input = gp_plan_input(plan, train, 0, i);
    if (input != NULL && input->bytes == sizeof x) continue;
    fprintf(stderr, "train: the plan is not that of line.json\n");
    return EXIT_FAILURE;
  }
  for (int step = 0; step < STEPS; ++step) {
    for (int i = 0; i < BATCH; ++i) {
      x[i] = (float)((step + 7 * i) % 21 - 10) / 10;
      y[i] = 3 * x[i] - 1;
    }
    check(gp_instance_run(instance, train, 0, inputs, 2, outputs, 1));
  }

  double slope = 0;
  double intercept = 0;
  check(gp_instance_get(instance, "line.weight", &slope));
  check(gp_instance_get(instance, "line.bias", &intercept));
  printf("y = %.3f x %+.3f, with a loss of %.3f\n", slope, intercept, loss);
  gp_instance_destroy(instance);
  gp_plan_destroy(plan);
  return EXIT_SUCCESS;
}
