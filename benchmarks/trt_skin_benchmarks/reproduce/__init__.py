"""`trt-skin reproduce`: the two papers' tables, measured again."""
