"""The best that one caption, given to every validation image, can score."""

import sys

from raytrain.formats.flickr import Flickr
from raytrain.tasks.captioning.scores import Cider
from raytrain.tasks.captioning.text import words_of


def main(root: str) -> None:
    dataset = Flickr(format="flickr", root=root).read()
    train, val = (
        [[words_of(each) for each in own] for own in split["captions"].to_pylist()]
        for split in (dataset.train, dataset.val)
    )
    cider = Cider(val)
    score, best = max((cider.mean([words] * len(val)), words) for own in train for words in own)
    print(f"Of the training captions, '{' '.join(best)}' scores the highest CIDEr: {score:.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
