"""What a user could run instead of trt-skin, each as a competent user would write it."""
