# KittiClass's lists of KITTI frames with their OpenStreetMap road types, in data/classification under the current folder.
format: image_list
root: data/classification
train: train4.txt
val: val4.txt
