# The TuSimple lane benchmark (2017), unpacked into data/tusimple under the current folder.
format: tusimple
root: data/tusimple
