"""The linear problem's true distances in every norm."""

import numpy as np

from tests import support


class LinearProblem(support.LinearProblem):
    def distances(self, norm):
        """In L1 the box always matters: pixels go to 0 or 1, the heaviest first."""
        if norm != "l1":
            return super().distances(norm)
        normals = self.weights.T[self.labels][:, None] - self.weights.T[None]
        pixels = self.images.reshape(len(self.images), 1, -1)
        order = np.argsort(-np.abs(normals), axis=-1)
        weight = np.take_along_axis(np.abs(normals), order, -1)
        room = np.take_along_axis(np.where(normals > 0, pixels, 1 - pixels), order, -1)
        leads = (self.logits.max(1, keepdims=True) - self.logits)[..., None]
        left = leads - (np.cumsum(weight * room, -1) - weight * room)
        moves = np.clip(left / np.maximum(weight, 1e-30), 0, room).sum(-1)
        return np.where((weight * room).sum(-1) > leads[..., 0], moves, np.inf).min(1)
