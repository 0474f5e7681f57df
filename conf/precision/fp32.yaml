name: fp32
