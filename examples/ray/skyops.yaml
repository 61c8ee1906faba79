project: ray
# It runs on this machine. For Kubernetes:
# infra:
#   kubernetes: {image: "python:3.11"}
