# `for` lists the methods, sets and features that cite the paper.
zhang2023openood:
  for: [OpenOOD]
  title: "OpenOOD v1.5: Enhanced Benchmark for Out-of-Distribution Detection"
  author: >-
    Zhang, Jingyang and Yang, Jingkang and Wang, Pengyun and Wang, Haoqi and Lin, Yueqian and
    Zhang, Haoran and Sun, Yiyou and Du, Xuefeng and Li, Yixuan and Liu, Ziwei and Chen, Yiran and
    Li, Hai
  journal: arXiv preprint arXiv:2306.09301
  year: 2023
yang2022fsood:
  for: [full-spectrum]
  title: Full-Spectrum Out-of-Distribution Detection
  author: Yang, Jingkang and Zhou, Kaiyang and Liu, Ziwei
  journal: arXiv preprint arXiv:2204.05306
  year: 2022
anonymous2024replicas:
  for: [Replicas]
  title: Power of Augmented Replicas in Out-of-Distribution Detection
  author: Anonymous
  howpublished: Submitted to ICLR 2025
  url: https://openreview.net/forum?id=cLj51OYBsh
  year: 2024
noh2023cod:
  for: [cod, cod_md, cod_norm]
  title: Simple and Effective Out-of-Distribution Detection via Cosine-based Softmax Loss
  author: Noh, SoonCheol and Jeong, DongEon and Lee, Jee-Hyong
  booktitle: ICCV
  year: 2023
hendrycks2017baseline:
  for: [msp]
  title: A Baseline for Detecting Misclassified and Out-of-Distribution Examples in Neural Networks
  author: Hendrycks, Dan and Gimpel, Kevin
  booktitle: ICLR
  year: 2017
hendrycks2022scaling:
  for: [mls, klm]
  title: Scaling Out-of-Distribution Detection for Real-World Settings
  author: >-
    Hendrycks, Dan and Basart, Steven and Mazeika, Mantas and Zou, Andy and Kwon, Joe and
    Mostajabi, Mohammadreza and Steinhardt, Jacob and Song, Dawn
  booktitle: ICML
  year: 2022
liang2018odin:
  for: [odin]
  title: Enhancing the Reliability of Out-of-distribution Image Detection in Neural Networks
  author: Liang, Shiyu and Li, Yixuan and Srikant, R.
  booktitle: ICLR
  year: 2018
liu2020energy:
  for: [ebo]
  title: Energy-based Out-of-distribution Detection
  author: Liu, Weitang and Wang, Xiaoyun and Owens, John and Li, Yixuan
  booktitle: NeurIPS
  year: 2020
lee2018mahalanobis:
  for: [mds, mds_ensemble, mds_balanced]
  title: A Simple Unified Framework for Detecting Out-of-Distribution Samples and Adversarial Attacks
  author: Lee, Kimin and Lee, Kibok and Lee, Honglak and Shin, Jinwoo
  booktitle: NeurIPS
  year: 2018
mueller2025mahalanobis:
  for: [mds_norm]
  title: "Mahalanobis++: Improving OOD Detection via Feature Normalization"
  author: Mueller, Maximilian and Hein, Matthias
  booktitle: ICML
  year: 2025
ren2021relative:
  for: [rmds]
  title: A Simple Fix to Mahalanobis Distance for Improving Near-OOD Detection
  author: >-
    Ren, Jie and Fort, Stanislav and Liu, Jeremiah and Roy, Abhijit Guha and Padhy, Shreyas and
    Lakshminarayanan, Balaji
  journal: arXiv preprint arXiv:2106.09022
  year: 2021
sun2022knn:
  for: [knn]
  title: Out-of-Distribution Detection with Deep Nearest Neighbors
  author: Sun, Yiyou and Ming, Yifei and Zhu, Xiaojin and Li, Yixuan
  booktitle: ICML
  year: 2022
park2023nnguide:
  for: [nnguide]
  title: Nearest Neighbor Guidance for Out-of-Distribution Detection
  author: Park, Jaewoo and Jung, Yoon Gyo and Teoh, Andrew Beng Jin
  booktitle: ICCV
  year: 2023
sehwag2021ssd:
  for: [ssd]
  title: "SSD: A Unified Framework for Self-Supervised Outlier Detection"
  author: Sehwag, Vikash and Chiang, Mung and Mittal, Prateek
  booktitle: ICLR
  year: 2021
huang2021gradnorm:
  for: [gradnorm]
  title: On the Importance of Gradients for Detecting Distributional Shifts in the Wild
  author: Huang, Rui and Geng, Andrew and Li, Yixuan
  booktitle: NeurIPS
  year: 2021
sun2021react:
  for: [react]
  title: "ReAct: Out-of-distribution Detection With Rectified Activations"
  author: Sun, Yiyou and Guo, Chuan and Li, Yixuan
  booktitle: NeurIPS
  year: 2021
sun2022dice:
  for: [dice]
  title: "DICE: Leveraging Sparsification for Out-of-Distribution Detection"
  author: Sun, Yiyou and Li, Yixuan
  booktitle: ECCV
  year: 2022
wang2022vim:
  for: [vim]
  title: "ViM: Out-Of-Distribution with Virtual-logit Matching"
  author: Wang, Haoqi and Li, Zhizhong and Feng, Litong and Zhang, Wayne
  booktitle: CVPR
  year: 2022
djurisic2023ash:
  for: [ash]
  title: Extremely Simple Activation Shaping for Out-of-Distribution Detection
  author: Djurisic, Andrija and Bozanic, Nebojsa and Ashok, Arjun and Liu, Rosanne
  booktitle: ICLR
  year: 2023
liu2023gen:
  for: [gen]
  title: "GEN: Pushing the Limits of Softmax-Based Out-of-Distribution Detection"
  author: Liu, Xixi and Lochman, Yaroslava and Zach, Christopher
  booktitle: CVPR
  year: 2023
xu2024scale:
  for: [scale]
  title: Scaling for Training Time and Post-hoc Out-of-distribution Detection Enhancement
  author: Xu, Kai and Chen, Rongyu and Franchi, Gianni and Yao, Angela
  booktitle: ICLR
  year: 2024
krizhevsky2009cifar:
  for: [CIFAR-10, CIFAR-100]
  title: Learning Multiple Layers of Features from Tiny Images
  author: Krizhevsky, Alex and Hinton, Geoffrey
  howpublished: Technical report, University of Toronto
  year: 2009
netzer2011svhn:
  for: [SVHN]
  title: Reading Digits in Natural Images with Unsupervised Feature Learning
  author: >-
    Netzer, Yuval and Wang, Tao and Coates, Adam and Bissacco, Alessandro and Wu, Bo and
    Ng, Andrew Y.
  booktitle: NIPS Workshop on Deep Learning and Unsupervised Feature Learning
  year: 2011
cimpoi2014textures:
  for: [Textures, DTD]
  title: Describing Textures in the Wild
  author: >-
    Cimpoi, Mircea and Maji, Subhransu and Kokkinos, Iasonas and Mohamed, Sammy and Vedaldi, Andrea
  booktitle: CVPR
  year: 2014
zhou2017places:
  for: [Places, Places365]
  title: "Places: A 10 million Image Database for Scene Recognition"
  author: Zhou, Bolei and Lapedriza, Agata and Khosla, Aditya and Oliva, Aude and Torralba, Antonio
  journal: IEEE Transactions on Pattern Analysis and Machine Intelligence
  year: 2017
vanhorn2018inaturalist:
  for: [iNaturalist]
  title: The iNaturalist Species Classification and Detection Dataset
  author: >-
    Van Horn, Grant and Mac Aodha, Oisin and Song, Yang and Cui, Yin and Sun, Chen and
    Shepard, Alex and Adam, Hartwig and Perona, Pietro and Belongie, Serge
  booktitle: CVPR
  year: 2018
deng2009imagenet:
  for: [ImageNet-1K, ImageNet-200, ImageNet-30]
  title: "ImageNet: A Large-Scale Hierarchical Image Database"
  author: Deng, Jia and Dong, Wei and Socher, Richard and Li, Li-Jia and Li, Kai and Fei-Fei, Li
  booktitle: CVPR
  year: 2009
lecun1998gradient:
  for: [MNIST]
  title: Gradient-Based Learning Applied to Document Recognition
  author: LeCun, Yann and Bottou, L{\'e}on and Bengio, Yoshua and Haffner, Patrick
  journal: Proceedings of the IEEE
  volume: 86
  number: 11
  pages: 2278--2324
  year: 1998
bitterwolf2023ninco:
  for: [NINCO]
  title: In or Out? Fixing ImageNet Out-of-Distribution Detection Evaluation
  author: Bitterwolf, Julian and Mueller, Maximilian and Hein, Matthias
  booktitle: ICML
  year: 2023
vaze2022openset:
  for: [SSB-hard]
  title: "Open-Set Recognition: A Good Closed-Set Classifier is All You Need"
  author: Vaze, Sagar and Han, Kai and Vedaldi, Andrea and Zisserman, Andrew
  booktitle: ICLR
  year: 2022
yang2023medmnist:
  for: [PathMNIST, PathMNIST (open set), BloodMNIST, BreastMNIST, RetinaMNIST, TissueMNIST]
  title: "MedMNIST v2 - A large-scale lightweight benchmark for 2D and 3D biomedical image classification"
  author: >-
    Yang, Jiancheng and Shi, Rui and Wei, Donglai and Liu, Zequan and Zhao, Lin and Ke, Bilian and
    Pfister, Hanspeter and Ni, Bingbing
  journal: Scientific Data
  volume: 10
  pages: 41
  year: 2023
ming2022mcm:
  for: [mcm]
  title: Delving into Out-of-Distribution Detection with Vision-Language Representations
  author: Ming, Yifei and Cai, Ziyang and Gu, Jiuxiang and Sun, Yiyou and Li, Wei and Li, Yixuan
  booktitle: NeurIPS
  year: 2022
