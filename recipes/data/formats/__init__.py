"""The kinds of row that a recipe can train on. Each is a `Format`, which turns a row into token ids and labels.

answers.py      `Answers`: a prompt and a good answer, or a chat (sft)
pairs.py        `Pairs` and `ScoredPairs`: a chosen and a rejected answer (dpo, reward)
labelled.py     `Labelled`: one answer, labelled good or bad (kto)
documents.py    `Documents`: plain text (clm)
rollouts.py     `Rollouts`: a prompt that the model answers during training (grpo, rloo, distill)
prompts.py      `Prompts`: a prompt that a trained model answers (evaluate, generate)

How the rows are then put into batches is in `trainers/batching/`.
"""
