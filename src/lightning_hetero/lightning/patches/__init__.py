"""This package holds every patch of Lightning, torch and torchmetrics, and every use of Lightning's private names.

The patches serve both `lightning` and `pytorch_lightning`. Each says why no subclass or public hook does its job.
`tests/test_upstream.py` fails when the code under a patch changes.
"""

from lightning_hetero.lightning.patches.batches import (
    EPOCH_HOOKS,
    call_user_hooks,
    has_hook,
    hook_owners,
    hooks_read,
    may_read_weights,
    may_swap_weights,
    transfer,
    user_hook_owners,
    validation_follows,
)
from lightning_hetero.lightning.patches.batchnorm import synchronise_batchnorm
from lightning_hetero.lightning.patches.fabric import (
    BackwardSyncControl,
    FabricStrategyInternals,
    intercept_fabric,
    launch_on_first_use,
    set_fabric_autocast,
)
from lightning_hetero.lightning.patches.gradients import intercept_gradients
from lightning_hetero.lightning.patches.hooks import intercept
from lightning_hetero.lightning.patches.loader_workers import shield_loader_workers
from lightning_hetero.lightning.patches.logs import (
    current_results,
    forget_log,
    intercept_logging,
    known_metrics,
    log_step,
    show_step_values,
    write_log,
)
from lightning_hetero.lightning.patches.loops import (
    dump,
    epoch_is_over,
    hide_progress,
    intercept_loops,
    load,
    loop_savepoint,
    prepare_validation_again,
    restart_fetcher,
    set_sampler_epoch,
    set_up_loaders_on_join,
    setting_holders,
    show_progress,
)
from lightning_hetero.lightning.patches.metrics import intercept_metrics
from lightning_hetero.lightning.patches.output import draw_progress, intercept_output, progress
from lightning_hetero.lightning.patches.remote import (
    abandon,
    attach,
    broadcasts_from_any_rank,
    compile_again,
    find_checkpoint,
    is_progress,
    is_progress_bar_state,
    link_checkpoint,
    loop_parts,
    prepare_for_worker,
    redirected_files,
    resume_arguments,
    run_stage,
    save_cli_config,
    uncompiled,
)
from lightning_hetero.lightning.patches.resuming import (
    correct_counters,
    dump_logged,
    intercept_resume,
    is_lightning_attribute,
    load_logged,
    logged_metrics,
    reload_epochs,
    reload_loaders,
    repeat_start_hooks,
    training_modes,
    was_saved_before_validation,
)
from lightning_hetero.lightning.patches.runtime import (
    add_no_sync,
    has_compiled_code,
    has_step_post_hooks,
    hide_cuda,
    intercept_autocast,
    intercept_collectives,
    intercept_parameter_reads,
    intercept_uniform_draws,
    save_as_cpu_tensors,
)
from lightning_hetero.lightning.patches.schedule import (
    batches_until_boundary,
    batches_until_checkpoint,
    batches_until_end,
    has_timed_checkpoint,
    needs_logged_values,
    plateau_intervals,
    will_set_up_loaders,
)
from lightning_hetero.lightning.patches.setup import (
    StrategyInternals,
    allow_unequal_slurm_jobs,
    announce_rank,
    asked_precision,
    devices_flag,
    sees_slurm,
)
from lightning_hetero.lightning.patches.state import (
    Trainer,
    batches_done,
    deliver_sigterm,
    in_hook,
    is_compiled,
    is_stock,
    is_tuner_exit,
    logging_step,
    module,
    our_classes,
    predictions,
    requeue,
    restore_callbacks,
    stage_of,
    step_plateau_schedulers,
    uses_distributed_sampler,
    validation_interval_elapsed,
    writes_logs_now,
)
