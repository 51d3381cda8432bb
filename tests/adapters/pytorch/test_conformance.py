import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from tests.adapters.conformance import Conformance
from tests.adapters.pytorch.nets import loader


class Call(nn.Module):
    """Runs the user's code in the middle of a forward pass."""

    action = None

    def forward(self, x):
        Call.action()
        return x


class TestPyTorch(Conformance):
    module = "torch"

    def build(self):
        torch.manual_seed(0)
        layers = (
            nn.Linear(4, 8),
            nn.BatchNorm1d(8),
            nn.ReLU(inplace=True),
            nn.Dropout(0.2),
            Call(),
            nn.Linear(8, 3),
        )
        return nn.Sequential(*layers)

    def train(self, model, steps, on_step=lambda number: None):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        Call.action = lambda: on_step(len(losses))
        for x, y in loader(steps, shuffle=True):
            optimizer.zero_grad()
            loss = nn.CrossEntropyLoss()(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        return losses

    def weights(self, model):
        return {f"Sequential_{name}": each.detach().numpy().copy() for name, each in model.named_parameters()}

    def random_state(self):
        return torch.get_rng_state().tolist()

    def patchable(self):
        loaders = torch.utils.data.dataloader
        return [
            *(
                torch,
                torch.autograd,
                torch.serialization,
                nn.utils,
                nn.utils.clip_grad,
                nn.Module,
                torch.Tensor,
            ),
            *(torch.optim.Optimizer, torch.optim.AdamW, torch.optim.Adam, torch.amp.GradScaler),
            *(loaders.DataLoader, loaders._BaseDataLoaderIter),
            *(_global_optimizer_pre_hooks, _global_optimizer_post_hooks),
            *(table for name, table in vars(nn.modules.module).items() if name.endswith("_hooks")),
        ]
