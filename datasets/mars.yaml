# MARS (Zheng et al., 2016), with info/ from MARS-evaluation, in data/mars under the current folder.
format: mars
root: data/mars
