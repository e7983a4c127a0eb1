# Market-1501 (Zheng et al., 2015), unpacked into data/market1501 under the current folder.
format: market1501
root: data/market1501
