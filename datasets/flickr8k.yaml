# Flickr8k (Hodosh, Young and Hockenmaier, 2013), unpacked into data/flickr8k under the current folder.
format: flickr
root: data/flickr8k
