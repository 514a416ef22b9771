"""A file of experts as one writes it for hivemind-server."""

import torch
from hivemind.moe.server.layers.custom_experts import register_expert_class


def sample_input(batch_size, hidden_dim):
    return torch.empty(batch_size, hidden_dim), torch.zeros(batch_size, 5, dtype=torch.int64)


@register_expert_class("tagger", sample_input)
class Tagger(torch.nn.Module):
    """Two inputs of different types, and two outputs of different shapes."""

    def __init__(self, hidden_dim):
        super().__init__()
        generator = torch.Generator().manual_seed(1)
        self.embedding, self.mixer = torch.nn.Embedding(10, hidden_dim), torch.nn.Linear(hidden_dim, hidden_dim)
        for parameter in self.parameters():
            parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator)

    def forward(self, rows, tags):
        mixed = self.mixer(rows + self.embedding(tags).mean(1)).tanh()
        return mixed, mixed[:, :3].cumsum(1)
