import signal
import time

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_hetero import HeteroStrategy
from lightning_hetero.comm.world import World
from lightning_hetero.parallel import powersgd
from lightning_hetero.parallel.methods import SYNC_METHODS
from support.compressed import POWERSGD, RATE, WIDTH, Linear, Wide, with_remainders
from support.models import fitted, samples, weights


def test_bf16_halves_what_travels_and_weights_unequal_ranks(ranks):
    def scenario(rig):
        sent, stock = [], World.start_sum
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(World, "start_sum", lambda world, flat: sent.append(flat.nbytes) or stock(world, flat))
            trainer, model = rig.trainer(hetero={"compression": "bf16"}, max_epochs=1), Wide()
            result = fitted(trainer, model, rig.loader(samples(64), 4))
        assert rig.reference or sum(sent) == trainer.global_step * sum(2 * each.numel() for each in model.parameters())
        return result

    result = ranks.match_reference(scenario, tolerance=2e-3)
    assert result["layers.0.weight"].dtype == torch.float32


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 3, "max_batch_size": 5}], ids=["plain", "parts"])
def test_powersgd_delivers_or_keeps_every_part_of_the_reference_gradients(ranks, options):
    def scenario(rig):
        hetero = POWERSGD | {"max_batch_size": options.get("max_batch_size")}
        trainer = rig.trainer(hetero=hetero, accumulate_grad_batches=options.get("accumulate_grad_batches", 1))
        trainer.fit(Linear(), rig.loader(samples(108), 6, True))
        return with_remainders(rig, trainer)

    ranks.match_reference(scenario)


def test_powersgd_does_not_depend_on_the_split_and_sends_a_sixteenth(ranks):
    def scenario(rig):
        results, sent, stock = [], [], World.start_sum
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(World, "start_sum", lambda world, flat: sent.append(flat.nbytes) or stock(world, flat))
            for split in ("equal", "idle first", "moving"):
                torch.manual_seed(0)
                trainer, model = rig.trainer(split, hetero=POWERSGD, precision="64-true", max_steps=5), Wide()
                results.append(fitted(trainer, model, rig.loader(samples(200), 8)))
        # A step sends the bucket and two factors. The end of a fit pools the remainders.
        assert [size == model.layers[2].weight.nbytes for size in sent] == 3 * (15 * [False] + [True])
        assert sent[1] + sent[2] == model.layers[2].weight.nbytes / 16
        return results

    first, *others = ranks.run(scenario)
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
    torch.testing.assert_close(first[1:], first[:1] * 2, rtol=1e-9, atol=1e-9)


def test_powersgd_is_exact_for_gradients_of_low_rank(two_ranks):
    def scenario(rig):
        # Two samples on each rank make a gradient of rank four, which is the width of the factors.
        trainer = rig.trainer("lopsided", hetero=POWERSGD, precision="64-true", max_steps=6)
        return fitted(trainer, Wide(), rig.loader(samples(24), 2))

    two_ranks.match_reference(scenario, tolerance=1e-8)


def test_a_resumed_run_keeps_its_remainders_bit_for_bit_even_inside_a_window(two_ranks):
    class Save(L.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            if (trainer.current_epoch, batch_idx) == (0, 4):
                trainer.save_checkpoint(f"{trainer.default_root_dir}/inside.ckpt")

    def scenario(rig):
        def fit(**options):
            trainer = rig.trainer("lopsided", hetero=POWERSGD, callbacks=Save(), accumulate_grad_batches=2)
            return fitted(trainer, Wide(), rig.loader(samples(128), 8), **options)

        return fit(), fit(ckpt_path=rig.folder / "inside.ckpt")

    for unbroken, resumed in two_ranks.run(scenario):
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_remainders_resume_on_more_ranks_and_a_lone_rank_delivers_them(two_ranks, three_ranks):
    def fit(rig, epochs, resume=None):
        hetero, keep = POWERSGD | {"global_batch_size": 12}, ModelCheckpoint(two_ranks_folder, f"after-{epochs}")
        options = {} if rig.reference else {"callbacks": keep, "enable_checkpointing": True}
        trainer = rig.trainer(hetero=hetero, max_epochs=epochs, **options)
        trainer.fit(Linear(), rig.loader(samples(48), 12 // rig.size), ckpt_path=None if rig.reference else resume)
        return with_remainders(rig, trainer)

    two_ranks_folder = two_ranks.folder
    two_ranks.run(lambda rig: fit(rig, 1))
    three_ranks.match_reference(lambda rig: fit(rig, 2, two_ranks_folder / "after-1.ckpt"))

    def alone(rig):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = L.Trainer(strategy=HeteroStrategy(**POWERSGD), accelerator="cpu", devices=1, max_epochs=3, **quiet)
        trainer.fit(model := Linear(), rig.loader(samples(48), 6), ckpt_path=two_ranks_folder / "after-2.ckpt")
        return weights(model)

    torch.testing.assert_close(two_ranks.reference(alone), two_ranks.reference(lambda rig: fit(rig, 3)))


@pytest.mark.parametrize("where", ["everywhere", "in a bias", "beside a matrix in no optimizer"])
def test_a_step_that_overflows_leaves_no_trace_and_remainders_do_not_follow_the_loss_scale(two_ranks, where):
    class Overflowing(Linear):
        def __init__(self):
            super().__init__()
            self.idle = nn.Parameter(torch.ones(WIDTH, WIDTH), requires_grad="optimizer" in where)

        def training_step(self, batch, batch_idx):
            with torch.autocast(self.device.type, enabled=False):
                loss = super().training_step(batch, batch_idx)["loss"] + self.idle.mean()
            if batch_idx != 2 or self.global_rank != self.trainer.world_size - 1:
                return loss
            return loss + self.layers.bias[0] * torch.inf if where == "in a bias" else loss * torch.inf

        def configure_optimizers(self):
            return torch.optim.SGD(self.layers.parameters(), lr=RATE)

    def scenario(rig):
        scaler = torch.amp.GradScaler(rig.accelerator, init_scale=64, growth_interval=2)
        trainer = rig.trainer("lopsided", hetero=POWERSGD, plugins=MixedPrecision("16-mixed", rig.accelerator, scaler))
        trainer.fit(Overflowing(), rig.loader(samples(60), 6))
        return with_remainders(rig, trainer), trainer.precision_plugin.scaler.get_scale()

    assert two_ranks.match_reference(scenario)[1] != 64


def test_remainders_travel_once_for_all_saves_of_a_step_and_never_for_weights_alone(two_ranks):
    class Save(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            for name in ("best", "last"):
                trainer.save_checkpoint(f"{trainer.default_root_dir}/{name}.ckpt", weights_only=trainer.global_step < 3)

    def scenario(rig):
        sent, stock = [], World.start_sum
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(World, "start_sum", lambda world, flat: sent.append(flat.numel()) or stock(world, flat))
            trainer = rig.trainer(hetero=POWERSGD, callbacks=Save(), max_steps=4)
            trainer.fit(Linear(), rig.loader(samples(48), 6))
        assert rig.reference or sent.count(WIDTH * WIDTH) == 2
        return with_remainders(rig, trainer)

    two_ranks.match_reference(scenario)


def test_sigterm_leaves_a_checkpoint_before_the_remainders_travel_and_then_waits_for_them(two_ranks):
    class Terminate(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

    def scenario(rig):
        path, early, stock = rig.folder / "interrupted.ckpt", [], World.start_sum

        def slowly(world, flat):
            if flat.numel() == WIDTH * WIDTH:
                time.sleep(2.5)
                early.append(torch.load(path))
            return stock(world, flat)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(World, "start_sum", slowly)
            patch.setenv("HETERO_TIMEOUTS", '{"termination": 2}')
            with pytest.raises(SystemExit):
                rig.trainer(hetero=POWERSGD, callbacks=Terminate()).fit(Linear(), rig.loader(samples(60), 6))
        return [(each["global_step"], bool(each["hetero"]["powersgd"])) for each in (*early, torch.load(path))]

    assert two_ranks.run(scenario) == [[(3, False), (3, True)]] * 2


@pytest.mark.parametrize("compression", ["bf16", "powersgd"])
def test_a_gpu_beside_a_cpu(mixed, compression):
    def scenario(rig):
        trainer = rig.trainer("lopsided", hetero={"compression": compression}, max_epochs=1)
        trainer.fit(Linear(), rig.loader(samples(48), 6))
        return with_remainders(rig, trainer)

    expected, tolerance = mixed.reference(scenario), 1e-2 if compression == "bf16" else 1e-4
    for result in mixed.run(scenario):
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


def test_what_powersgd_cannot_serve_is_refused(two_ranks):
    class Manual(Wide):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

    class Searching(Wide):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    class Probing(Wide):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure)
            optimizer.step(closure)

    for kind, cause in [(Manual, "manual optimization"), (Searching, "LBFGS"), (Probing, "several gradients")]:
        two_ranks.refuse(
            lambda rig, kind=kind: rig.trainer(hetero=POWERSGD).fit(kind(), rig.loader(samples(8), 2)), cause, "'bf16'"
        )
    with pytest.raises(ValueError, match="compression must be one of None, 'bf16', 'powersgd', but it is 'fp16'"):
        HeteroStrategy(compression="fp16")


def payload(module, compression):
    return SYNC_METHODS[compression].bytes_per_step(module)


@given(st.lists(st.integers(0, 3000), max_size=3), st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
def test_compression_never_sends_more(shape, dtype):
    parameter = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
    assert payload(nn.ParameterList([parameter]), "bf16") == 2 * parameter.numel()
    assert payload(nn.ParameterList([parameter]), "powersgd") <= parameter.nbytes / (
        4 if powersgd.columns_for(parameter) else 1
    )


def test_a_sparse_embedding_is_not_counted_as_if_it_travelled_whole():
    assert payload(nn.Sequential(nn.Embedding(1000, 200, sparse=True), nn.Linear(200, 1)), None) == 4 * 201
