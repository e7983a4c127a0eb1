# CULane (Pan et al., 2018), unpacked into data/culane under the current folder.
format: culane
root: data/culane
