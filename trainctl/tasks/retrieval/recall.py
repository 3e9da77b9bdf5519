"""Recall at 1, 5 and 10 in both directions, from one image's scores at a time."""

import torch
from torch import Tensor
from torchmetrics import Metric

CUTOFFS = (1, 5, 10)


class Recall(Metric):
    """Recall of a caption's image (`irK`), and of any of an image's captions (`trK`), among the K best.

    A wrong candidate that ties with the right one ranks above it, so a constant score earns nothing. The matrix of
    scores is never held: for each caption, only those of its own image and of the ten best others are.
    """

    higher_is_better = True
    text_ranks: list[Tensor]
    own_scores: list[Tensor]
    rival_scores: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("text_ranks", [], "cat")
        # These two have one entry while they are updated, and one for each rank once the ranks are merged.
        self.add_state("own_scores", [], "cat")
        self.add_state("rival_scores", [], "cat")

    def update(self, scores: Tensor, is_own: Tensor, is_rival: Tensor) -> None:
        """Count one image.

        Args:
            scores: Its score with each caption, of shape (captions,).
            is_own: Which captions are its own, of the same shape.
            is_rival: Which captions compete with its own, of the same shape.
        """
        # A NaN counts against the model, whichever candidate has it.
        lowest = torch.finfo(scores.dtype).min
        own = torch.where(is_own, scores.nan_to_num(lowest), -torch.inf)
        wrong = torch.where(is_own, -torch.inf, scores.nan_to_num(torch.inf))
        self.text_ranks.append(((wrong >= own.max()) & is_rival).sum())

        self.own_scores = [torch.stack([*self.own_scores, own]).amax(0)]
        rivals = torch.cat([*self.rival_scores, wrong[:, None]], 1)
        self.rival_scores = [rivals.topk(min(max(CUTOFFS), rivals.shape[1]), dim=1).values]

    def compute(self) -> dict[str, Tensor]:
        own = torch.stack(self.own_scores).amax(0)
        image_ranks = (torch.cat(self.rival_scores, 1) >= own[:, None]).sum(1)
        was_scored = own > -torch.inf
        text_ranks = torch.stack(self.text_ranks)
        recalls = {}
        for cutoff in CUTOFFS:
            recalls[f"ir{cutoff}"] = ((image_ranks < cutoff) & was_scored).sum() / was_scored.sum()
            recalls[f"tr{cutoff}"] = (text_ranks < cutoff).sum() / len(text_ranks)
        return {"ir1_plus_tr1": recalls["ir1"] + recalls["tr1"], **recalls}
