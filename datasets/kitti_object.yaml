# The cars of the KITTI object benchmark (Geiger, Lenz and Urtasun, 2012), in data/kitti_object under the current folder.
format: kitti_object
root: data/kitti_object
classes: [Car]
