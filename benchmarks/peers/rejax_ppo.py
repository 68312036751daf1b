"""A spec's sweep in Rejax, with a process pinned to each core and its runs under one `vmap`.

Usage: rejax_ppo.py SPEC.json, in an environment with rejax-requirements.txt. The last line printed
is JSON, with an entry for each run. Rejax keeps no training returns, so a score is the mean of
its own evaluation: 128 episodes of the final policy, or the greedy ones of the spec's
`final_evaluation`. `core_seconds` leave out compiling and that.
"""

import json
import math
import multiprocessing
import os
import sys
import time
from pathlib import Path

spec = json.loads(Path(sys.argv[1]).read_text())
params = spec["params"]


def train(core: int, runs: list[tuple[float, int]]) -> list[dict]:
    os.sched_setaffinity(0, {core})
    import gymnax
    import jax
    from gymnax.wrappers.compat import LegacyStepAPIWrapper
    from rejax import PPO
    from rejax.evaluate import evaluate

    class WithOldStep(LegacyStepAPIWrapper):
        """Rejax expects the step of gymnax 0.x. It copies its env, which this wrapper fails at."""

        def __deepcopy__(self, memo):
            return self

    name = spec["env"].removeprefix("gymnax/")
    gymnax.register("legacy", lambda: WithOldStep(gymnax.make(name)[0]))
    batch, envs = params["train_batch_size"], params["num_envs_per_env_runner"]
    iterations = math.ceil(spec["stop"]["steps"] / batch)
    algorithm = PPO.create(
        env="legacy",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": params["fcnet_hiddens"]},
        num_envs=envs,
        num_steps=batch // envs,
        num_minibatches=batch // params["minibatch_size"],
        num_epochs=params["num_epochs"],
        vf_coef=params["vf_loss_coeff"],
        gae_lambda=1.0,
        clip_eps=0.3,
        ent_coef=0.0,
    )

    def learn(lr, seed):
        own = algorithm.replace(learning_rate=lr)
        state = own.init_state(jax.random.PRNGKey(seed))
        state = jax.lax.fori_loop(0, iterations, lambda _, each: own.train_iteration(each), state)
        return state.actor_ts.params

    def greedy_score(weights):
        def act(observation, key):
            chances = algorithm.actor.apply(weights, observation[None], method="_action_dist")
            return chances.mode()[0]

        env, own, key = algorithm.env, algorithm.env_params, jax.random.PRNGKey(0)
        episodes = spec["final_evaluation"]["episodes"]
        return evaluate(act, key, env, own, episodes, own.max_steps_in_episode)[1].mean()

    def score(weights):
        if "final_evaluation" in spec:
            return greedy_score(weights)
        state = algorithm.init_state(jax.random.PRNGKey(0))
        state = state.replace(actor_ts=state.actor_ts.replace(params=weights))
        return algorithm.eval_callback(algorithm, state, state.rng)[1].mean()

    rates, seeds = (jax.numpy.array(column) for column in zip(*runs, strict=True))
    compiled = jax.jit(jax.vmap(learn)).lower(rates, seeds).compile()
    began = time.perf_counter()
    weights = jax.block_until_ready(compiled(rates, seeds))
    cost = {"steps": iterations * batch, "core_seconds": (time.perf_counter() - began) / len(runs)}
    scores = jax.jit(jax.vmap(score))(weights).tolist()
    return [cost | {"lr": lr, "score": each} for (lr, _), each in zip(runs, scores, strict=True)]


if __name__ == "__main__":
    runs = [(lr, seed) for lr in params["lr"]["grid"] for seed in spec["seeds"]]
    cores = sorted(os.sched_getaffinity(0))
    shares = [(core, runs[index :: len(cores)]) for index, core in enumerate(cores)]
    with multiprocessing.get_context("spawn").Pool(len(cores)) as pool:
        print(json.dumps([run for share in pool.starmap(train, shares) for run in share]))
