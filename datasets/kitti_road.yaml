# The KITTI road benchmark (Fritsch, Kuehnl and Geiger, 2013), unpacked into data/kitti_road under the current folder.
format: kitti_road
root: data/kitti_road
