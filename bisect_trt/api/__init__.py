"""What programs call: `bisect_trt.run` and `bisect_trt.record`."""
