"""What the gradients' state machine says when it refuses or warns."""

IN_BLOCK = (
    "the gradients are still scaled inside an amp.scale_loss block. Clip and step after the block, "
    "and do not nest two blocks of one optimizer."
)
UNKNOWN_SCALE = (
    "the gradients are still scaled inside an amp.scale_loss block, or one that was interrupted. "
    "Clip and step after the block, or call optimizer.zero_grad() to drop them."
)
DELAYED = (
    "the gradients are still scaled, because the last amp.scale_loss block had "
    "delay_unscale=True. Pass False for the last backward before a step."
)
EDITED_WHILE_SCALED = (
    "gradients were changed after amp.scale_loss, but with defer_unscale=True or a narrow "
    "storage= they are still scaled. Clip with clip_optimizer_grad_norm_fused, or edit them "
    "through amp.master_params(optimizer)."
)
EDITED_AFTER_CLIP = (
    "gradients were changed after clip_optimizer_grad_norm_fused, whose factor a fused optimizer "
    "applies in step(). Clip after the last change."
)
NOT_SCALED = (
    "backward ran outside amp.scale_loss, so the loss was not scaled and small gradients may have "
    "underflowed. A step on inf or NaN is skipped, but the loss scale never moves. Call backward "
    "inside `with amp.scale_loss(loss, optimizer) as scaled:`, or for a trainer use "
    "apex_adapt.integrations."
)
HAS_MASTERS = (
    "with master weights, the model's gradients are not what the optimizer applies. "
    "Use clip_optimizer_grad_norm_fused."
)
SHARDED = (
    "a sharded optimizer has taken the gradients off its parameters, so they cannot be read or "
    "clipped there. Use its grad_norm() and clip_grad_norm()."
)
