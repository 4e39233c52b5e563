"""The CUDA driver, device memory, and the pipeline that the GPU backends share."""
