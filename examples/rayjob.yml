# A sweep as a KubeRay RayJob. Not tested on Kubernetes.
# The image holds Ray 2.61, torch and packtune[cluster], and the spec and env code under /sweep.
# The secret holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cartpole-lr
spec:
  entrypoint: packtune run /sweep/cartpole.yaml --address auto --out s3://my-bucket/cartpole-lr
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_SIGNAL: SIGINT, RAY_JOB_STOP_WAIT_TIME_S: "120"}
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: my-packtune-image
              envFrom: [{secretRef: {name: sweep-storage}}]
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: my-packtune-image
                envFrom: [{secretRef: {name: sweep-storage}}]
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
