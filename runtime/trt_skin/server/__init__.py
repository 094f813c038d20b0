"""`trt-skin serve`: HTTP in front of one stream of the model."""
