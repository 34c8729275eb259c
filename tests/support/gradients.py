"""Compare one step on the fast path with the same step of the unmodified trainer."""

import torch


def gradients(model):
    return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.grad is not None])


def assert_close(ours, stock, tolerance=1e-5):
    assert stock.norm() > 0 and (ours - stock).norm() <= tolerance * stock.norm()


def one_step(module, values):
    """The loss and gradients of one optimizer step, away from LoRA's zero start and from the reference."""
    trainer = module.build(values)
    assert (trainer.compact is not None) == (values["compact"] == "on")
    getattr(trainer, "tabulate_reference", lambda: None)()
    torch.manual_seed(1)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    seen = []
    trainer.create_optimizer().register_step_pre_hook(lambda *_: seen.append(gradients(trainer.model)))
    return torch.tensor(trainer.train().training_loss), seen[0]


def compare(module, settings, tmp_path, tolerance=1e-5, **options):
    name = module.RECIPE.name
    ours, stock = (
        one_step(
            module,
            settings(
                name,
                compact=mode,
                max_steps=1,
                save_strategy="no",
                report_to="none",
                output_dir=tmp_path / mode,
                **options,
            ),
        )
        for mode in ("on", "off")
    )
    for mine, theirs in zip(ours, stock, strict=True):
        assert_close(mine, theirs, tolerance)
