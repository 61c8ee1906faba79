project: pytorch
# It runs on this machine. For Kubernetes, with a storage class that has ReadWriteMany:
# infra:
#   kubernetes: {image: "python:3.11"}
