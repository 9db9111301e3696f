"""Muon from its definition, by singular values, in float64. It shares no code with FusedMuon."""

import math

import torch

OPTIONS = dict(
    lr=0.05,
    weight_decay=0.2,
    momentum=0.8,
    nesterov=False,
    ns_coefficients=(3.0, -3.2, 1.2),
    eps=1e-3,
    ns_steps=4,
    adjust_lr_fn="match_rms_adamw",
)


class ExactMuon(torch.optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, {**OPTIONS, "stacked": False, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None and p.numel()):
                mu, g = group["momentum"], p.grad.double()
                m = self.state[p]["m"] = mu * self.state[p].get("m", 0) + (1 - mu) * g
                x = (1 - mu) * g + mu * m if group["nesterov"] else m
                x = x if group["stacked"] else x.reshape(len(x), -1)
                u, s, v = torch.linalg.svd(x, full_matrices=False)
                s = s / s.norm(dim=-1, keepdim=True).clamp(min=group["eps"])
                triples = torch.tensor(group["ns_coefficients"], dtype=torch.float64)
                for a, b, c in triples.expand(group["ns_steps"], 3):
                    s = a * s + b * s**3 + c * s**5
                rows, columns = x.shape[-2:]
                ratio = {
                    "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
                    "spectral_unclamped": math.sqrt(rows / columns),
                }.get(group["adjust_lr_fn"], math.sqrt(max(1, rows / columns)))
                update = (u * s.unsqueeze(-2) @ v).reshape(p.shape)
                p.copy_(p - group["lr"] * (group["weight_decay"] * p + ratio * update))
