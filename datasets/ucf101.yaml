# UCF101 (Soomro, Zamir and Shah, 2012), with UCF-101/ and ucfTrainTestlist/ in data/ucf101 under the current folder.
format: ucf101
root: data/ucf101
