# A Ray cluster on AWS: a small head, GPU spot workers that train, and CPU spot workers that decode.
# It has not been launched on a cloud. First make a security group, since the one that Ray would make opens SSH to the
# world, whatever rules are added to it. In this one the nodes reach each other, and SSH reaches them from you alone:
#   group=$(aws ec2 create-security-group --group-name raytrain --description raytrain --query GroupId --output text)
#   aws ec2 authorize-security-group-ingress --group-id $group --protocol all --source-group $group
#   aws ec2 authorize-security-group-ingress --group-id $group --protocol tcp --port 22 --cidr YOUR_ADDRESS/32
# Replace every value marked CHANGE. Then, in the checkout:
#   pip wheel --no-deps --wheel-dir dist .
#   ray get-auth-token --generate
#   ray up cluster.yaml
#   ray dashboard cluster.yaml      (an SSH tunnel to the job server, at http://127.0.0.1:8265)
cluster_name: raytrain
max_workers: 12  # the sum of the node types', or CPU nodes could leave no place for a GPU
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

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
      SecurityGroupIds: &groups [sg-00000000000000000]  # CHANGE: the group from above; every node type needs it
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
      SecurityGroupIds: *groups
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
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disk

file_mounts:
  ~/dist: ./dist

initialization_commands: []
setup_commands:
  # A new machine runs its own upgrades first. Its Python may be too old, so uv brings one.
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv
  - python3 -m venv ~/uv && ~/uv/bin/pip install uv==0.14.0
  - ~/uv/bin/uv venv --allow-existing --seed --python 3.12 ~/venv
  - >-
    ~/uv/bin/uv pip install --python ~/venv --reinstall-package raytrain
    ~/dist/raytrain-0.1.0-py3-none-any.whl boto3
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
