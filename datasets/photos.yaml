# Any photos, in data/photos under the current folder.
format: photos
root: data/photos
