// The work of `ppo` in minibatch.py, on RLtools. ppo.py builds and runs it.
// It takes a seed, and prints the seconds of training and the mean reward of all its steps.

// RLtools needs its headers in this order.
#include <rl_tools/operations/cpu_mux.h>
#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>
#include <rl_tools/nn/layers/standardize/operations_generic.h>
#include <rl_tools/nn_models/mlp_unconditional_stddev/operations_generic.h>
#include <rl_tools/nn_models/sequential/operations_generic.h>
#include <rl_tools/nn/optimizers/adam/operations_generic.h>
#include <rl_tools/rl/environments/pendulum/operations_generic.h>
#include <rl_tools/rl/algorithms/ppo/loop/core/config.h>
#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>

#include <ctime>
#include <iostream>
#include <memory>
#include <string>

namespace pendulum = rl_tools::rl::environments::pendulum;
namespace ppo = rl_tools::rl::algorithms::ppo;

using Cpu = rl_tools::devices::DEVICE_FACTORY<>;
using Count = Cpu::index_t;
using Floats = rl_tools::numeric_types::Policy<float>;
using Task = rl_tools::rl::environments::Pendulum<
    pendulum::Specification<float, Count, pendulum::DefaultParameters<float>>>;

constexpr Count ROUNDS = 74, STEPS = 1024, COPIES = 4, BATCH = 256;

struct Learning : ppo::DefaultParameters<Floats, Count, BATCH> {
  static constexpr Count N_EPOCHS = 2;
  static constexpr float GAMMA = 0.9, LAMBDA = 0.9;
  static constexpr float INITIAL_ACTION_STD = 2, ACTION_ENTROPY_COEFFICIENT = 0;
};

// The networks' defaults are two hidden layers of 64 units with ReLU, and Adam at 0.001.
struct Sizes : ppo::loop::core::DefaultParameters<Floats, Count, Task> {
  using PPO_PARAMETERS = Learning;
  static constexpr Count STEP_LIMIT = ROUNDS, BATCH_SIZE = BATCH, EPISODE_STEP_LIMIT = 200;
  static constexpr Count N_ENVIRONMENTS = COPIES, ON_POLICY_RUNNER_STEPS_PER_ENV = STEPS;
};

using Training = ppo::loop::core::Config<Floats, Count, Cpu::SPEC::RANDOM::ENGINE<>, Task, Sizes,
                                         ppo::loop::core::ConfigApproximatorsSequential>;

int main(int, char** arguments) {
  Cpu cpu;
  auto run = std::make_unique<Training::State<Training>>();
  rl_tools::malloc(cpu, *run);

  double rewards = 0;
  const std::clock_t start = std::clock();
  rl_tools::init(cpu, *run, std::stoul(arguments[1]));
  for (Count round = 0; round < ROUNDS; round++) {
    rl_tools::step(cpu, *run);
    for (Count i = 0; i < STEPS * COPIES; i++) {
      rewards += rl_tools::get(run->on_policy_runner_dataset.rewards, i, 0);
    }
  }
  const double seconds = double(std::clock() - start) / CLOCKS_PER_SEC;
  std::cout << seconds << " " << rewards / (ROUNDS * STEPS * COPIES) << "\n";
}
