"""However tokens are sent to experts, only the chosen experts are computed."""

import pytest
import torch
from torch.nn import functional as F

from dunnock.plan import ops
from support.capturing import WIDTH, Checked

EXPERTS, CHOSEN = 5, 2


def expert(m, number, x):
    gate, up = (m.linear(f"{name}{number}", x, 32) for name in ("gate", "up"))
    return m.linear(f"down{number}", F.silu(gate) * up)


def routed(m, x, k=CHOSEN):
    scores, chosen = m.linear("router", x, EXPERTS).topk(k)
    return scores.softmax(-1), chosen


def by_where(m, x):
    x = x[0]
    (shares, chosen), result = routed(m, x), torch.zeros_like(x)
    counts = torch.bincount(chosen.flatten(), minlength=EXPERTS).tolist()
    for number in range(EXPERTS):
        if counts[number]:
            rows, slots = torch.where(chosen == number)
            result[rows] += expert(m, number, x[rows]) * shares[rows, slots, None]
    return result[None]


def by_one_hot(m, x):
    x = x[0]
    (shares, chosen), result = routed(m, x), torch.zeros_like(x)
    mask = F.one_hot(chosen, EXPERTS).permute(2, 1, 0)
    for (number,) in (mask.sum((1, 2)) > 0).nonzero():
        slots, rows = torch.where(mask[number])
        result.index_add_(0, rows, expert(m, int(number), x[rows]) * shares[rows, slots, None])
    return result[None]


def by_sparse_gates(m, x):
    scores = m.linear("router", x, EXPERTS)
    best, chosen = scores.topk(CHOSEN)
    gates = torch.full_like(scores, -torch.inf).scatter(-1, chosen, best).softmax(-1)
    result = torch.zeros_like(x)
    for number in range(EXPERTS):
        mask = (chosen == number).any(-1)
        if mask.any():
            result[mask] += expert(m, number, x[mask]) * gates[mask][:, number, None]
    return result


def slot_by_slot(m, x):
    (shares, chosen), result = routed(m, x), expert(m, "shared", x)
    for slot in range(CHOSEN):
        for number in range(EXPERTS):
            mask = chosen[..., slot] == number
            if mask.sum() > 0:
                result[mask] += 2.5 * shares[..., slot][mask, None] * expert(m, number, x[mask])
    return result


def by_repeating_tokens(m, x):
    shares, chosen = routed(m, x[0])
    copies = x[0].repeat_interleave(CHOSEN, 0)
    results = torch.empty_like(copies)
    for number in range(EXPERTS):
        mask = chosen.view(-1) == number
        results[mask] = expert(m, number, copies[mask])
    return (results.view(-1, CHOSEN, WIDTH) * shares[..., None]).sum(1)[None]


def all_then_gathered(m, x):
    shares, chosen = routed(m, x)
    every = torch.stack([expert(m, number, x) for number in range(EXPERTS)], 2)
    return (every.gather(2, chosen[..., None].expand(-1, -1, -1, WIDTH)) * shares[..., None]).sum(2)


def switch(m, x):
    share, chosen = m.linear("router", x, EXPERTS).softmax(-1).max(-1)
    result = torch.zeros_like(x)
    for number in range(EXPERTS):
        result[chosen == number] = expert(m, number, x[chosen == number])
    return result * share[..., None]


def by_sorting(m, x):
    x = x[0]
    shares, chosen = routed(m, x)
    order = chosen.flatten().argsort()
    ends = chosen.flatten().bincount(minlength=EXPERTS).cumsum(0)
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    result = torch.zeros_like(x)
    for number, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        own = order[start:end]
        rows = own // CHOSEN
        result.index_add_(0, rows, expert(m, number, x[rows]) * shares.flatten()[own, None])
    return result[None]


def by_sorting_and_scattering(m, x):
    shares, chosen = routed(m, x[0])
    order, result, start = chosen.view(-1).argsort(), torch.zeros_like(x[0]), 0
    rows = order // CHOSEN
    for number, end in enumerate(chosen.view(-1).bincount().numpy().cumsum()):
        if start < end:
            own = expert(m, number, x[0, rows[start:end]])
            own.mul_(shares.view(-1, 1)[order[start:end]])
            result.scatter_reduce_(0, rows[start:end, None].repeat(1, WIDTH), own, reduce="sum")
        start = end
    return result[None]


def sorted_results(m, x):
    shares, chosen = routed(m, x[0])
    counts = chosen.new_zeros(len(chosen), EXPERTS).scatter_(1, chosen, 1).sum(0)
    order = chosen.view(-1).sort().indices
    parts = x[0, order // CHOSEN].split(counts.tolist())
    return shares, order, torch.cat([expert(m, n, part) for n, part in enumerate(parts)])


def by_sorting_and_writing_back(m, x):
    shares, order, results = sorted_results(m, x)
    unsorted = torch.empty_like(results)
    unsorted[order] = results
    return unsorted.view(1, *shares.shape, -1).mul_(shares[..., None]).sum(2)


def by_sorting_twice(m, x):
    shares, order, results = sorted_results(m, x)
    return (results[order.argsort()].view(1, *shares.shape, -1) * shares[..., None]).sum(2)


def by_sorting_and_adding_once(m, x):
    shares, order, results = sorted_results(m, x)
    weighted = results * shares.view(-1, 1)[order]
    return torch.zeros_like(x[0]).index_add(0, order // CHOSEN, weighted)[None]


def by_masks_of_tokens_and_of_choices(m, x):
    (shares, chosen), result = routed(m, x), torch.zeros_like(x)
    for number in chosen.unique().tolist():
        mask = (chosen == number).any(-1)
        share = shares[mask][chosen[mask] == number]
        result[mask] += expert(m, number, x[mask]) * share[:, None]
    return result


@pytest.mark.parametrize(
    "layer",
    [
        by_where,
        by_one_hot,
        by_sparse_gates,
        slot_by_slot,
        by_repeating_tokens,
        all_then_gathered,
        switch,
        by_sorting,
        by_sorting_and_scattering,
        by_sorting_and_writing_back,
        by_sorting_twice,
        by_sorting_and_adding_once,
        by_masks_of_tokens_and_of_choices,
    ],
)
def test_a_spelling_of_routing(layer):
    checked = Checked(layer)
    assert [len(op.matrices) for op in checked.ops(ops.Experts)] == [EXPERTS] * 3
    assert checked.kinds["Linear"] <= 3  # the router, and a shared expert


def test_experts_in_a_branch_that_the_logits_ignore():
    def layer(m, x):
        m.further = by_sparse_gates(m, x + x.roll(-1, 1))
        return x.tanh()

    assert not Checked(layer).kinds["Linear"]


def test_experts_of_different_kinds_all_run_and_are_still_right():
    def layer(m, x):
        (shares, chosen), result = routed(m, x), torch.zeros_like(x)
        for number in range(EXPERTS):
            hidden = m.linear(f"up{number}", x, 8 + number).relu()
            weight = (shares * (chosen == number)).sum(-1, keepdim=True)
            result += m.linear(f"down{number}", hidden) * weight
        return result

    assert not Checked(layer).kinds["Experts"]


def test_weights_that_are_indexed_by_the_choice():
    def layer(m, x):
        shares, chosen = routed(m, x)
        hidden = torch.einsum("btd,btkdh->btkh", x, m.weight("up", EXPERTS, WIDTH, 16)[chosen])
        each = torch.einsum(
            "btkh,btkhd->btkd", hidden.relu(), m.weight("down", EXPERTS, 16, WIDTH)[chosen]
        )
        return (each * shares[..., None]).sum(2)

    kinds = Checked(layer).kinds
    assert (kinds["Experts"], kinds["Lookup"]) == (2, 1)
