# A Ray cluster on AWS: a small head, GPU spot workers that train, and CPU spot workers that decode.
# It passes Ray's schema, but has not been launched on a cloud. Replace every value marked CHANGE, then:
#   ray get-auth-token --generate
#   ray up cluster.yaml
#   ray dashboard cluster.yaml      (an SSH tunnel to the job server, at http://127.0.0.1:8265)
cluster_name: raytrain
max_workers: 12
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # Nodes reach each other, and SSH reaches them from your network alone. Ray's own default opens SSH to the world.
  security_group:
    GroupName: raytrain
    IpPermissions:
      - IpProtocol: tcp
        FromPort: 22
        ToPort: 22
        IpRanges:
          - CidrIp: 192.0.2.1/32  # CHANGE: your own address

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver, and neither trains nor decodes
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image ami-00000000000000000  # CHANGE: an Ubuntu image of your region with NVIDIA's driver
      IamInstanceProfile: {Name: raytrain-head}  # CHANGE: may start nodes, and use your bucket
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: &worker_profile {Name: raytrain-worker}  # CHANGE: may use your bucket
      BlockDeviceMappings: *disk
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: *worker_profile
      BlockDeviceMappings: *disk

# Run `ray up` in the checkout, after: pip wheel --no-deps --wheel-dir dist .
file_mounts:
  ~/dist: ./dist

initialization_commands: []
setup_commands:
  - sudo apt-get update && sudo apt-get install -y python3-venv
  - python3 -m venv ~/venv
  - >-
    ~/venv/bin/pip install ~/dist/raytrain-0.1.0-py3-none-any.whl boto3
    ray==2.61.0 torch==2.14.1 timm==1.0.32 mlflow==3.19.0 pyarrow==26.0.1
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_JOB_STOP_WAIT_TIME_S=120
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
