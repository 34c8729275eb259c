"""Parts that several recipes share. Each file has a group of settings, and the `Hooks` that act on them.

A recipe's settings dataclass inherits from the groups that it wants, and `Recipe.hooks` lists their hooks.

prompt_length.py    --max_prompt_length
samples.py          --generate_during_eval: a few answers to read at each evaluation
metrics.py          --metrics: an answer to every eval prompt, and its scores
reference.py        the frozen reference model of dpo, kto, grpo and rloo
on_policy.py        sampling answers during training, with or without vLLM
rewards.py          --reward_funcs
tool_loop.py        running the tools that the model calls

These files import PyTorch, TRL and the scorers only inside their functions, so that a recipe's --help is quick.
"""
