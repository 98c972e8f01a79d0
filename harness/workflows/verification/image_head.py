"""The check that `loss` trains the image-level head, with high logits for forged images."""

import torch
from torch import Tensor, nn

from harness.inference.device import seed_everything
from harness.inference.predictor import compute_loss
from harness.workflows.verification.subject import (
    CheckSkipped,
    ContractError,
    DetectorUnderTest,
    compute_outputs,
    format_names,
    get_trainable_parameters,
    require_trainable,
)


@torch.backends.cudnn.flags(enabled=False, allow_tf32=False)  # cuDNN's LSTM has no eval-mode backward pass
def check_image_head(subject: DetectorUnderTest) -> None:
    """Check the head: the trainable parameters that `image_logits` depend on, and `mask_logits` do not."""
    detector, (images, masks) = require_trainable(subject), subject.create_batch(1)
    outputs = compute_outputs(detector, images)
    if "image_logits" not in outputs:
        raise CheckSkipped("no image_logits")
    parameters = get_trainable_parameters(detector)
    logit_gradients = _compute_gradients(outputs["image_logits"], parameters)
    shared_names = _compute_gradients(outputs["mask_logits"], parameters)
    head = {name: parameters[name] for name in logit_gradients if name not in shared_names}
    if not head:
        return
    trained_names = _compute_gradients(compute_loss(detector.train(), *subject.create_batch(2)), head)
    if untrained := [name for name in head if name not in trained_names]:
        raise ContractError(
            f"image_logits depend on {format_names(untrained)}, which loss() does not train; add a loss term "
            "with the labels masks.amax(dim=(1, 2, 3)), or return no image_logits"
        )
    loss_gradients = []
    for targets in (torch.zeros_like(masks), masks):
        seed_everything("image-head")
        loss_gradients.append(
            _compute_gradients(compute_loss(detector.eval(), images.clone(), targets), head)
        )
    authentic, forged = loss_gradients
    # The first-order change of the logit, if a descent step has a forged label in place of an authentic one.
    changes = [
        float(((authentic[name] - forged[name]) * logit_gradients[name]).sum())
        for name in authentic.keys() & forged.keys()
        if logit_gradients[name].any()
    ]
    if changes and max(changes) <= 0:
        raise ContractError(
            "loss() does not train image_logits to be higher for forged images than for authentic ones; "
            "use the labels masks.amax(dim=(1, 2, 3))"
        )


def _compute_gradients(output: Tensor, parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    """Return the gradient of `output.sum()` for those of `parameters` that are in its graph."""
    if not output.requires_grad:
        return {}
    gradients = torch.autograd.grad(
        output.sum(), list(parameters.values()), retain_graph=True, allow_unused=True
    )
    return {name: grad for name, grad in zip(parameters, gradients, strict=True) if grad is not None}
