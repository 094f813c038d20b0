# make gpu-check [IMAGES=FOLDER] [OUT=FOLDER] [MODEL=BUNDLE] [ONLY="PART ..."] [LIMIT=SECONDS] [REHEARSE=1]
PYTHON ?= python3
OUT ?= out/gpu-check

.PHONY: gpu-check
gpu-check:
	PYTHONPATH="benchmarks$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m trt_skin_benchmarks.gpu.check "$(OUT)" \
		$(if $(IMAGES),--images "$(IMAGES)") $(if $(MODEL),--model "$(MODEL)") \
		$(if $(ONLY),--only $(ONLY)) $(if $(LIMIT),--seconds $(LIMIT)) $(if $(REHEARSE),--rehearse)
