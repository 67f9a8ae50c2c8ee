"""Train a DFlash drafter for a chat model, on replies that the model writes itself.

    python -m tools.train_dflash data --model MODEL --out replies.npz --seconds 120
    python -m tools.train_dflash train --model MODEL --data replies.npz --out drafter --seconds 420
    python -m tools.train_dflash evaluate --model MODEL --drafter drafter

It needs PyTorch, transformers and the `actorlm` command. Run it from the repository's root.

The self-made training prompts ask for explanations, facts, definitions, instructions, lists,
advice, opinions, stories, poems, articles, new code, arithmetic, small talk, summaries, rewrites,
answers about a passage, and follow-ups. Others are written by the model.

The held-out prompts of benches/prompts/held_out.jsonl ask for emails, itineraries, recipes,
troubleshooting, role-play, comparisons, advertising, job interviews, counterfactuals, code reviews,
quizzes and speeches. No template asks for these, and prompts that name them are dropped.
"""
