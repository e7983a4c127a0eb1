# A KubeRay job: a head, GPU workers that train, and CPU workers that decode. It has not been launched on a cluster.
# Build the image with deploy/Dockerfile. The secret `raytrain` holds your bucket's keys; KubeRay makes the token.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytrain
spec:
  # A retry has the same --out, so it resumes.
  entrypoint: python -m raytrain train /app/recipe.yaml --workers 1:8 --out s3://my-bucket/runs/first
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    # Only this gives the token to the operator, the submitter, the autoscaler and the workers' init containers.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image my-registry/raytrain:0.1.0
              envFrom: &secrets
                - secretRef: {name: raytrain}
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: "16", memory: 32Gi}
