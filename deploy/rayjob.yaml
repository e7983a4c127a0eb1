# A KubeRay job: a head, GPU workers that train, and CPU workers that decode. It has not been launched on a cluster.
# The image needs raytrain with ray 2.61.0, and your recipe. The secret holds your bucket's keys and a RAY_AUTH_TOKEN.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytrain
spec:
  # A retry has the same --out, so it resumes.
  entrypoint: python -m raytrain train /app/recipe.yaml --workers 1:8 --out s3://my-bucket/runs/first
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: &image my-registry/raytrain:0.1.0
          envFrom: &secrets
            - secretRef: {name: raytrain}
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    autoscalerOptions:
      envFrom: *secrets
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: *image
              envFrom: *secrets
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
      - groupName: cpu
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
