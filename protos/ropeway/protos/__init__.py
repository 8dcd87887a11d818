"""The public gRPC API (`inference_pb2`, `inference_pb2_grpc`) and the internal router-worker frames (`link_pb2`)."""
